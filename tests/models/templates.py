"""Chat templates, one for each way in which open models spell their calls."""


def _template(calls: str) -> str:
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


_CALL = '{"tool": "{{ c.function.name }}", "with": {{ c.function.arguments | tojson }}}'

PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
TAGGED = _template(f"{{% for c in m.tool_calls %}}<call>\n{_CALL}\n</call>{{% endfor %}}")
MARKED_LIST = _template(
    f"[CALLS][{{% for c in m.tool_calls %}}{_CALL}{{% if not loop.last %}}, {{% endif %}}{{% endfor %}}]"
)
ONE_BARE_CALL = _template(
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
    f"{{% set c = m.tool_calls[0] %}}{_CALL}"
)
# Like SmolLM3's: it shows the tools and asks for calls in tags, but writes only the content of a message.
ASKS_FOR_TAGS = (
    '{% if tools %}{{ tools | tojson }} Call one so: <tool_call>\n{"name": ...}\n</tool_call>{% endif %}' + PLAIN
)
