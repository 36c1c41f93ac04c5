import pytest
import torch

from opsd.rollout.noise import philox, philox_keys, sample_seed, waiting_times
from tests.support.draws import naive_philox, naive_waiting_times

# The known answers of Philox4x32-10 that Random123 publishes: the key with its second word first, counter and result.
KNOWN_ANSWERS = [
    (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    (2**64 - 1, [2**32 - 1] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        0x299F31D0_A4093822,
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_philox_gives_the_published_answers(device):
    keys, counters, answers = zip(*KNOWN_ANSWERS, strict=True)
    words = philox(torch.from_numpy(philox_keys(keys)).to(device), torch.tensor(counters, device=device).unbind(1))
    assert words.tolist() == list(answers)
    assert list(map(naive_philox, keys, counters)) == list(answers)


def test_waiting_times_depend_on_the_seed_and_the_position_alone():
    seeds = [0, 2**63, sample_seed(0, 1, "a", 0, 0)]
    positions = torch.tensor([[0, 7, 2**20], [1, 8, 3]])
    times = waiting_times(torch.from_numpy(philox_keys(seeds)), positions, count=7)
    for step in range(2):
        for row, seed in enumerate(seeds):
            expected = naive_waiting_times(seed, int(positions[step, row]), count=7)
            torch.testing.assert_close(times[step, row], expected.float())


def test_each_part_of_the_seed_matters():
    parts = [
        (0, 1, "a", 0, 0),
        (1, 1, "a", 0, 0),
        (0, 2, "a", 0, 0),
        (0, 1, "b", 0, 0),
        (0, 1, "a", 1, 0),
        (0, 1, "a", 0, 1),
    ]
    assert len(set(philox_keys([sample_seed(*arguments) for arguments in parts]))) == len(parts)
