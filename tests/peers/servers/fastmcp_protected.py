"""An MCP server that is an OAuth resource server of its own, on fastmcp.

Usage: ISSUER=URL fastmcp_protected.py [http]
ISSUER is an issuer.ts, and ALG (RS256 by default) must be the same for both.
"""

import asyncio
import os
import sys
from pathlib import Path

from fastmcp import FastMCP
from fastmcp.server.auth import RemoteAuthProvider
from fastmcp.server.auth.providers.jwt import JWTVerifier
from fastmcp.server.dependencies import get_access_token
from fastmcp_tasks import TasksExtension
from mcp_types import ToolAnnotations
from pydantic import AnyHttpUrl
from serve import serve_http
from starlette.types import ASGIApp


def whoami() -> str:
    token = get_access_token()
    assert token is not None
    return str(token.claims["sub"])


async def report(doc: str, gate: str) -> str:
    """Runs until the file `gate` exists. Files beside it say that it started or was stopped."""
    try:
        Path(f"{gate}.started").touch()
        while not Path(gate).exists():
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        Path(f"{gate}.stopped").touch()
        raise
    return f"report on {doc}"


def build(origin: str) -> ASGIApp:
    issuer = os.environ["ISSUER"]
    verifier = JWTVerifier(
        jwks_uri=f"{issuer}/jwks",
        issuer=issuer,
        audience=f"{origin}/mcp",
        algorithm=os.environ.get("ALG"),
    )
    auth = RemoteAuthProvider(
        verifier,
        authorization_servers=[AnyHttpUrl(issuer)],
        base_url=origin,
        # The issuer refuses a login that asks for no scope.
        scopes_supported=["mcp"],
    )
    server = FastMCP("protected", auth=auth)
    server.tool(whoami, annotations=ToolAnnotations(read_only_hint=True))
    server.add_extension(TasksExtension())
    server.tool(report, task=True)
    return server.http_app(path="/mcp")


if __name__ == "__main__":
    if "ISSUER" not in os.environ or sys.argv[1:] not in ([], ["http"]):
        sys.exit(__doc__)
    serve_http(build)
