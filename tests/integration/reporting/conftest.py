import itertools
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import games
from tests.support.files import write_rows
from tests.support.ranks import train


class Tables(games.Gallery):
    """Opens each episode in another way, and answers with pictures only where the row asks for them."""

    numbers = itertools.count()

    def reset(self, has_pictures, **row):
        super().reset(**row)
        self._has_pictures = has_pictures
        return f" You sit at table {next(self.numbers)}."

    def _answer(self, checksum):
        return (games.Gallery if self._has_pictures else games.Echo)._answer(self, checksum)


@pytest.fixture(scope="session")
def played(base, tmp_path_factory):
    """A greedy run of episodes with offline W&B, in which the episodes of a row differ by their openings."""
    folder = tmp_path_factory.mktemp("played")
    rows = [
        {"id": "words", "prompt": "Play.", "turns": 3, "has_pictures": False},
        {"id": "pictures", "prompt": "Look.", "turns": 9, "has_pictures": True},
    ]
    path = write_rows(folder / "games.jsonl", rows)
    settings = {
        "data.train": path,
        "data.eval": path,
        "data.shuffle": False,
        "rollout.environment": "tests.integration.reporting.conftest:Tables",
        "rollout.samples_per_prompt": 2,
        "rollout.temperature": 0,
        "rollout.max_turns": 4,
        "rollout.max_turn_tokens": 4,
        "rollout.max_new_tokens": 600,
        "train.prompts_per_step": 2,
        "logging.wandb": "offline",
    }
    return train(folder, base | settings).succeeded()


@pytest.fixture
def refusing_server():
    """Stands in for W&B on loopback, and rejects every request."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path)
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()
