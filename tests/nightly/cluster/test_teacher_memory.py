"""A rank's peak resident memory, loading included, above that of the same run with a tiny teacher."""

from tests.support.ranks import train


def test_sharding_cuts_a_teachers_memory_on_each_rank(tmp_path, large_models):
    tiny, large, size, settings = large_models

    def peak(name, teacher, placement):
        own = {"student.model": tiny, "teacher.model": teacher, "teacher.placement": placement}
        return train(tmp_path / name, settings | own, 2).succeeded().steps[0]["memory/peak_gb"]

    least = peak("least", tiny, "colocate")
    whole, sharded = peak("whole", large, "colocate") - least, peak("sharded", large, "sharded") - least
    print(f"\nA teacher of {size:.2f} GB takes {whole:.2f} GB whole, and {sharded:.2f} GB sharded.")
    assert 1.9 < size < 2.3 and sharded < 0.6 * min(whole, size)
