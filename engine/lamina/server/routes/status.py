"""What the server has loaded, and how it is doing."""

import importlib.metadata

import prometheus_client
import pydantic
from fastapi import APIRouter, Response

from lamina.options import GenerateOptions, parse
from lamina.options.adapters import AdapterOptions, Choice
from lamina.server.call import Call, Calling, invalid_field
from lamina.server.faults import Fault
from lamina.server.lora import LoraScale, chosen_lora, lora_names
from lamina.server.replies import Json, reply
from lamina.server.routes.text import spelled_ends
from lamina.server.settings import as_llama_cpp

router = APIRouter()


@router.get("/health")
@router.get("/v1/health")
async def health() -> Response:
    return reply({"status": "ok"})


@router.get("/v1/models")
@router.get("/models")
async def models(call: Calling) -> Response:
    return reply({"object": "list", "data": [_model(call)]})


@router.get("/v1/models/{name:path}")
async def model(call: Calling, name: str) -> Response:
    if name != call.service.alias:
        raise Fault(404, f"the only model is {call.service.alias}", "model", "model_not_found")
    return reply(_model(call))


@router.get("/props")
async def props(call: Calling) -> Response:
    llm, defaults = call.llm, as_llama_cpp(parse(GenerateOptions, call.llm.chat_defaults))
    return reply(
        {
            "default_generation_settings": {"n_ctx": llm.context, "params": defaults},
            "total_slots": llm.budget.max_sequences,
            "model_alias": call.service.alias,
            "model_path": call.service.alias,  # where it lies is no client's business
            "chat_template": llm.tokenizer.chat_template or "",
            **spelled_ends(llm.tokenizer),
            "modalities": {"vision": False, "audio": False},
            "build_info": f"lamina-{importlib.metadata.version('lamina')}",
            "kernels": llm.implementations,
        }
    )


@router.get("/metrics")
async def metrics(call: Calling) -> Response:
    report = prometheus_client.generate_latest(call.service.metrics.registry)
    return Response(report, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/lora-adapters")
async def lora_adapters(call: Calling) -> Response:
    chosen = call.llm.adapters.by_name({"lora": call.account.lora})["lora"] or ()
    scales = {choice.name: choice.scale for choice in map(Choice.read, chosen)}
    names = enumerate(lora_names(call.llm))
    return reply([{"id": index, "path": name, "scale": scales.get(name, 0.0)} for index, name in names])


@router.post("/lora-adapters")
async def set_lora_adapters(call: Calling) -> Response:
    call.subject = "lora"
    try:
        scales = pydantic.TypeAdapter(list[LoraScale]).validate_python(call.json())
    except pydantic.ValidationError as error:
        raise invalid_field(error, "lora") from None
    call.account.lora = parse(AdapterOptions, {"lora": chosen_lora(call.llm, scales)}).lora
    return reply({"success": True})


def _model(call: Call) -> Json:
    llm, service = call.llm, call.service
    sizes = {"n_vocab": len(llm.tokenizer), "n_ctx": llm.context, "n_embd": llm.budget.width}
    meta = sizes | {"size": llm.budget.weight_bytes}
    return {
        "id": service.alias,
        "object": "model",
        "created": service.started,
        "owned_by": "lamina",
        "meta": meta,
    }
