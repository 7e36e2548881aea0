"""An MCP server for the tests: on stdio or, given a port, on HTTP."""

import asyncio
import os
import sys

from mcp.server.mcpserver import MCPServer
from mcp.types import BlobResourceContents, EmbeddedResource, ImageContent

server = MCPServer("tests", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def setting(name: str) -> str:
    """Read an environment variable."""
    return os.environ.get(name, "unset")


@server.tool()
async def wait(seconds: float) -> str:
    """Wait."""
    await asyncio.sleep(seconds)
    return "waited"


@server.tool()
def process() -> int:
    """Tell the server's process id."""
    return os.getpid()


@server.tool(structured_output=False)
def photo(data: str, embedded: bool = False):
    """Send a PNG file's base64 back as an image, between two texts."""
    resource = BlobResourceContents(uri="file:///photo.png", blob=data, mime_type="image/png")
    block = ImageContent(type="image", data=data, mime_type="image/png")
    return ["Before", EmbeddedResource(type="resource", resource=resource) if embedded else block, "after"]


@server.tool()
def crash() -> str:
    """End the server."""
    os._exit(1)


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
