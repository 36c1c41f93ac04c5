"""`opsd.train` on two ranks: at every ZeRO stage in one process, and under a real launcher."""

import textwrap

from tests.support.checks.training.python_runs import assert_runs_share_a_process
from tests.support.ranks import launch


def test_several_runs_on_two_ranks_equal_the_command_and_leave_nothing_behind(tmp_path, resumable):
    assert_runs_share_a_process(tmp_path, resumable, stages=(2, 3, 0, 2), ranks=2)


def test_twice_under_a_launcher(tmp_path, base):
    script = """
        import sys
        import opsd
        from examples.jsd import jsd

        first = opsd.train(sys.argv[2], loss={"routing": lambda batch: jsd(batch)})
        second = opsd.train(sys.argv[2], output_dir=first.output_dir / "second")
        assert abs(first.metrics[0]["loss"] - second.metrics[0]["loss"]) < 1e-6
    """
    (tmp_path / "script.py").write_text(f"import sys\nsys.path.append('.')\n{textwrap.dedent(script)}")
    launcher, settings = ["torchrun", "--nproc_per_node", "2"], base | {"train.zero_stage": 3}
    result = launch(tmp_path, launcher, settings, script=[str(tmp_path / "script.py")]).succeeded()
    assert result.output.count("on 2 rank(s)") == 2 and "Traceback" not in result.output
