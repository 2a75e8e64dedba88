"""Runs one tool as a task of revision 2026-07-28, on fastmcp.

Usage: fastmcp_client.py URL TOKEN TOOL ARGS_JSON
"""

import asyncio
import json
import sys
from typing import Any

from fastmcp import Client
from fastmcp_tasks import call_tool_task
from mcp.client import session
from mcp_types import CallToolResult, ElicitRequestFormParams, ElicitRequestParams

# The probe waits for a server on stdio to start. After the usual 10 s, which a busy machine can
# take for that, the client would fall back to the older revision.
session.DISCOVER_TIMEOUT_SECONDS = 60.0

BY_TYPE: dict[str, object] = {"boolean": True, "number": 1, "integer": 1, "array": []}


def fill(field: dict[str, Any]) -> object:
    if "default" in field:
        return field["default"]
    if "enum" in field:
        return field["enum"][0]
    if "oneOf" in field:
        return field["oneOf"][0]["const"]
    return BY_TYPE.get(field["type"], "Ada")


async def accept(
    _message: str, _response_type: object, params: ElicitRequestParams, _context: object
) -> dict[str, Any]:
    """Accept an elicitation, with a fitting value for each field of its form."""
    if not isinstance(params, ElicitRequestFormParams):
        return {}
    return {name: fill(field) for name, field in params.requested_schema["properties"].items()}


async def main(url: str, token: str, tool: str, arguments: str) -> None:
    async with Client(url, auth=token, elicitation_handler=accept) as client:
        await client.list_tools()
        task = await call_tool_task(client, tool, json.loads(arguments))
        parsed = await task.result()
    result = CallToolResult(
        content=parsed.content,
        structured_content=parsed.structured_content,
        is_error=parsed.is_error,
    )
    wire = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    print(json.dumps({"task": task.task_id, "result": wire}))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [url, token, tool, arguments]:
            asyncio.run(main(url, token, tool, arguments))
        case _:
            sys.exit(__doc__)
