"""Anthropic messages and OpenAI responses as the chat request that vLLM turns them into."""

import json
from typing import Any

from picker.prompt.chat import BILLING_LINE, Json


def from_messages(body: Json) -> Json:
    system = _system_text(body.get("system"))
    messages = [{"role": "system", "content": system}] if system else []
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if role == "system":
            messages.append({"role": role, "content": _system_text(content)})
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _from_blocks(role, content)
    chat = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs")}
    if body.get("tools") is not None:
        chat["tools"] = [_tool(tool, "input_schema") for tool in body["tools"]]
    if (body.get("thinking") or {}).get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    elif effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _system_text(content: str | list[Json] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(
        b["text"] for b in content if b["type"] == "text" and not b["text"].startswith(BILLING_LINE)
    )


def _from_blocks(role: str, blocks: list[Json]) -> list[Json]:
    """Tool results become messages of their own, ahead of the rest."""
    results: list[Json] = []
    message: Json = {"role": role}
    for block in blocks:
        kind = block["type"]
        if kind == "thinking":
            message["reasoning"] = message.get("reasoning", "") + block["thinking"]
        elif kind == "tool_use":
            call = _call(block["id"], block["name"], json.dumps(block.get("input") or {}))
            message.setdefault("tool_calls", []).append(call)
        elif kind == "tool_result":
            content = block.get("content") or ""
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            text = "\n".join(part["text"] for part in parts if part["type"] == "text")
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text})
            if images := [part for part in parts if part["type"] == "image"]:
                results.append({"role": "user", "content": images})
        elif kind == "image" or (kind == "text" and block["text"]):
            # Clients move `cache_control` from turn to turn, and it is no part of the prompt.
            part = {key: value for key, value in block.items() if key != "cache_control"}
            message.setdefault("content", []).append(part)
    return [*results, message] if role != "user" or "content" in message else results


def from_responses(body: Json) -> Json:
    items = body["input"] if "input" in body else body["items"]
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "function_call":
            call = _call(item["call_id"], item["name"], item["arguments"])
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            messages.append({"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]})
        elif kind == "message":
            messages.append({"role": item["role"], "content": item["content"]})
        else:
            messages.append({"role": "assistant", "content": json.dumps(item)})
    chat: Json = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs")}
    if body.get("tools"):
        chat["tools"] = [_tool(tool, "parameters") for tool in body["tools"]]
    if effort := (body.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def responses_is_plain(body: Json) -> bool:
    """Whether the chat above is the whole prompt. Stored history, tools and reasoning items vary by model."""
    items = body.get("input")
    return (
        items is not None
        and not any(body.get(key) for key in ("previous_response_id", "conversation", "tools"))
        and (isinstance(items, str) or all(item.get("type", "message") == "message" for item in items))
    )


def _call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(tool: Json, schema_field: str) -> Json:
    function = {key: tool.get(key) for key in ("name", "description", "strict", "defer_loading")}
    return {"type": "function", "function": {**function, "parameters": tool.get(schema_field)}}
