"""The floor: aiohttp and a list. It validates, guards and records nothing, and it too encodes each message once."""

import aiohttp
import msgspec

from benchmarks.runtime import work

encode, decode = msgspec.json.encode, msgspec.json.decode

PARAMETERS = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "Words to look for."},
        "limit": {"type": "integer", "description": "The most rows to touch.", "default": 10},
    },
    "required": ["query"],
}


def build(url: str, job: work.Job):
    functions = {function.__name__: function for function in work.functions(job)}
    tools = [
        {"type": "function", "function": {"name": name, "description": each.__doc__[:40], "parameters": PARAMETERS}}
        for name, each in functions.items()
    ]
    opening = encode({"model": work.MODEL, "tools": tools})[:-1] + b',"messages":['
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
    headers = {"Content-Type": "application/json", "Authorization": "Bearer none"}

    async def ask(prompt: str) -> str:
        sent = [encode({"role": "system", "content": work.INSTRUCTIONS}), encode({"role": "user", "content": prompt})]
        while True:
            body = b"".join((opening, b",".join(sent), b"]}"))
            async with session.post(f"{url}/chat/completions", data=body, headers=headers) as response:
                message = decode(await response.read())["choices"][0]["message"]
            if "tool_calls" not in message:
                return message["content"]
            sent.append(encode(message))
            for call in message["tool_calls"]:
                text = await functions[call["function"]["name"]](**decode(call["function"]["arguments"]))
                sent.append(encode({"role": "tool", "tool_call_id": call["id"], "content": text}))

    return ask
