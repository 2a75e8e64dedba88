"""Checks each line of a file against a format's published definition, and prints its problems.

Usage: check.py ocsf|otlp FILE
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path


def ocsf() -> Callable[[str], list[str]]:
    from jsonschema import Draft202012Validator
    from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

    validators = {}

    def problems(line: str) -> list[str]:
        event = json.loads(line)
        version, uid = event["metadata"]["version"], event["class_uid"]
        if (version, uid) not in validators:
            schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))
            name = schema.lookup_class_name_from_uid(class_uid=uid)
            validators[version, uid] = Draft202012Validator(schema.get_class_schema(name, []))
        errors = validators[version, uid].iter_errors(event)
        return [f"{error.json_path}: {error.message}" for error in errors]

    return problems


def otlp() -> Callable[[str], list[str]]:
    from google.protobuf.json_format import Parse, ParseError
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

    def problems(line: str) -> list[str]:
        try:
            Parse(line, ExportLogsServiceRequest())
        except ParseError as error:
            return [str(error)]
        return []

    return problems


check = {"ocsf": ocsf, "otlp": otlp}[sys.argv[1]]()
lines = Path(sys.argv[2]).read_text(encoding="utf-8").splitlines()
print(json.dumps([problem for line in lines for problem in check(line)]))
