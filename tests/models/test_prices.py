import warnings

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from sekisho.models import Anthropic, OpenAIChat, Prices
from sekisho.models.prices import listing
from sekisho.transcript import Usage
from tests.models.server import Raw
from tests.models.talk import HELLO

HOSTS = {
    "openai": "api.openai.com",
    "anthropic": "api.anthropic.com",
    "google": "generativelanguage.googleapis.com",
    "groq": "api.groq.com",
    "mistral": "api.mistral.ai",
    "deepseek": "api.deepseek.com",
    "perplexity": "api.perplexity.ai",
}


@pytest.mark.parametrize("provider", HOSTS)
def test_our_sums_agree_with_genai_prices(server, provider):
    url, compared = f"https://{HOSTS[provider]}/v1", 0
    for entry in next(each for each in get_snapshot().providers if each.id == provider).models:
        for size in (5_000, 200_000, 200_001, 900_000):
            theirs = genai_prices.Usage(
                input_tokens=size,
                output_tokens=700,
                cache_read_tokens=1000,
                cache_write_tokens=300,
                output_reasoning_tokens=200,
            )
            with warnings.catch_warnings(action="ignore"):
                try:
                    expected = genai_prices.calc_price(theirs, entry.id, provider_api_url=url).total_price
                except LookupError:
                    continue
            ours = OpenAIChat(entry.id, base_url=url).price(Usage(1, size, 700, 1000, 300, 200))
            assert ours == pytest.approx(float(expected)), entry.id
            compared += 1
    assert compared


def test_an_hour_of_cache_costs_more_to_write(server):
    usage = Usage(1, 1000, cache_write_tokens=1000)
    short, long = (Anthropic("claude-sonnet-4-5", cache=cache).price(usage) for cache in ("5m", "1h"))
    assert long / short == pytest.approx(2 / 1.25)


async def test_a_reply_is_priced_by_override_then_by_the_server_then_by_name(server):
    assert (await server.model(name="unlisted").acomplete(HELLO)).usage.usd is None
    priced = server.model(name="unlisted", prices=Prices(2, 10, cached=1))
    assert (await priced.acomplete(HELLO)).usage.usd == pytest.approx((40 * 2 + 60 * 1 + 20 * 10) / 1e6)
    server.will(*[Raw({"choices": [{"message": {}}], "usage": {"prompt_tokens": 1_000_000, "cost": 0.5}})] * 2)
    assert [(await model.acomplete(HELLO)).usage.usd for model in (server.model(), priced)] == [0.5, 2]


def test_a_damaged_or_unwritable_cache_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    look_up = listing.__wrapped__
    expected = look_up("deepseek-chat", "api.deepseek.com")
    assert expected.tariffs and look_up("deepseek-chat", "api.deepseek.com") == expected
    (file,) = tmp_path.rglob("*.json")
    file.write_text('{"tariffs": 3')
    assert look_up("deepseek-chat", "api.deepseek.com") == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert look_up("deepseek-chat", "api.deepseek.com") == expected
