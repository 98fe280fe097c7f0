"""llama.cpp's slots: listing them, and saving, restoring and erasing what they last made."""

import asyncio
import re
import time
from pathlib import Path

from fastapi import APIRouter, Request, Response

from lamina.server.call import Body, Call, Calling
from lamina.server.faults import Fault
from lamina.server.replies import Json, reply
from lamina.server.service import Slot

router = APIRouter()


class FileBody(Body):
    filename: str


@router.get("/slots")
async def slots(call: Calling, request: Request) -> Response:
    if "fail_on_no_slot" in request.query_params and call.llm.activity.running >= len(call.account.slots):
        raise Fault(503, "no slot is free")
    return reply([_described(call, slot) for slot in call.account.slots])


@router.post("/slots/{id_slot}")
async def act(call: Calling, request: Request, id_slot: str) -> Response:
    actions = {"save": _save, "restore": _restore, "erase": _erase}
    if not (slot := {str(slot.id): slot for slot in call.account.slots}.get(id_slot)):
        raise Fault.at("id_slot", f"the slots are 0 to {len(call.account.slots) - 1}")
    if (name := request.query_params.get("action")) not in actions:
        raise Fault.at("action", "it must be save, restore or erase")
    call.queue()
    start, outcome = time.perf_counter(), await actions[name](call, slot)
    return reply(
        {"id_slot": slot.id, **outcome, "timings": {f"{name}_ms": 1e3 * (time.perf_counter() - start)}}
    )


async def _save(call: Call, slot: Slot) -> Json:
    path, last = _named_path(call), slot.last
    if not last:
        raise Fault.at("id_slot", f"no completion has ended in slot {slot.id}, so there is nothing to save")
    await call.in_turn(asyncio.to_thread, call.llm.save, last, path)
    return {"filename": path.name, "n_saved": len(last.cached_ids), "n_written": _size(path)}


async def _restore(call: Call, slot: Slot) -> Json:
    path = _named_path(call)
    slot.last = await call.in_turn(asyncio.to_thread, call.llm.restore, path)
    return {"filename": path.name, "n_restored": slot.cached_tokens, "n_read": _size(path)}


async def _erase(call: Call, slot: Slot) -> Json:
    erased, last, slot.last = slot.cached_tokens, slot.last, None
    if last:
        await call.in_turn(asyncio.to_thread, call.llm.clear_prefix_cache, last)
    return {"n_erased": erased}


def _named_path(call: Call) -> Path:
    if not (folder := call.service.options.state_folder):
        raise Fault(501, "the server has no folder for saved state; start it with --state-folder")
    name = call.read(FileBody, "filename").filename
    if not re.fullmatch(r"\w[\w .+=@,()-]*", name) or len(name.encode()) > 255:
        raise Fault.at("filename", "it must be a plain name of up to 255 bytes, with no folder in it")
    own = f"@{call.caller[:16]}" if call.caller else ""  # no filename starts so
    if (path := folder.absolute() / own / name).is_symlink():
        raise Fault.at("filename", "it names a link, which may lead out of the folder")
    return path


def _described(call: Call, slot: Slot) -> Json:
    """With no text, as this is for monitoring."""
    return {
        "id": slot.id,
        "n_ctx": call.llm.context,
        "is_processing": slot.requests > 0,
        "n_past": slot.cached_tokens,
    }


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
