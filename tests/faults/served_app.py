"""An agent behind uvicorn, whose author has written no shutdown code."""

import asyncio

from fastapi import FastAPI

from loopgrid_otel import LoopGridADKPlugin
from tests.support import Shop

app, plugin = FastAPI(), LoopGridADKPlugin()


@app.get("/refund")
async def run(seconds: float = 0):
    async def refund(amount: int) -> dict:
        """Refund an amount."""
        await asyncio.sleep(seconds)
        return {}

    await Shop(plugin, tools=[refund]).run()
