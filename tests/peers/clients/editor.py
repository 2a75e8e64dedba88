"""Checks TOML files against a JSON Schema, as an editor does, and prints each file's problems.

Usage: editor.py SCHEMA FILE...
"""

import json
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft7Validator  # type: ignore[import-untyped]

schema, *files = (Path(name).read_text() for name in sys.argv[1:])
Draft7Validator.check_schema(json.loads(schema))
validator = Draft7Validator(json.loads(schema))
problems = [[error.message for error in validator.iter_errors(tomllib.loads(f))] for f in files]
print(json.dumps(problems))
