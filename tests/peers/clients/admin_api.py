"""Makes given calls to the admin API, and checks each answer against the API's description.

Usage: admin_api.py DESCRIPTION_FILE URL CALLS_JSON

It prints each call's status. schemathesis cannot guess real ids, so the test supplies these calls.
"""

import json
import sys
from typing import Any, NotRequired, TypedDict, cast

import schemathesis
from schemathesis.checks import CHECKS, load_all_checks
from schemathesis.specs.openapi.schemas import OpenApiSchema

WANTED = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
]


class Call(TypedDict):
    operation: str
    token: str
    id: NotRequired[str]
    query: NotRequired[dict[str, Any]]
    body: NotRequired[dict[str, Any]]


def make(schema: OpenApiSchema, url: str, call: Call) -> int:
    operation = schema.find_operation_by_id(call["operation"])
    case = operation.Case(
        path_parameters={"id": call["id"]} if "id" in call else None, query=call.get("query")
    )
    if "body" in call:
        case.body, case.media_type = call["body"], "application/json"
    response = case.call_and_validate(
        base_url=url,
        headers={"Authorization": f"Bearer {call['token']}"},
        checks=cast("list[Any]", CHECKS.get_by_names(WANTED)),
        timeout=60,
    )
    return response.status_code


def main(description: str, url: str, calls: str) -> None:
    load_all_checks()
    schema = schemathesis.openapi.from_path(description)
    schema.validate()
    print(json.dumps([make(schema, url, call) for call in json.loads(calls)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
