from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from anvil.providers.local import STARTER


@pytest.mark.timeout(600, func_only=True)  # The first run's fixture downloads the model.
def test_the_starter_gives_six_lanes_the_same_right_answer(starter, new_servers, ask):
    endpoint = ask(new_servers(), STARTER).result()

    def answer(_):
        response = httpx.post(
            f"{endpoint.base_url}/chat/completions",
            headers={"Authorization": f"Bearer {endpoint.api_key}"},
            json={"messages": [{"role": "user", "content": "What is the capital of France?"}]},
            timeout=None,
            trust_env=False,
        )
        return response.json()["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(6) as lanes:
        (text,) = set(lanes.map(answer, range(6)))
    assert "Paris" in text
    assert endpoint.context_window == 16_384
