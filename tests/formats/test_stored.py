"""Files as each released format version wrote them. They are never regenerated: they must keep opening."""

from pathlib import Path

import numpy as np
import pytest

import pendctl as pc

HERE = Path(__file__).parent


def test_version_1():
    results, scenario = pc.Results(HERE / "results-1"), pc.load_scenario(HERE / "scenario-1.toml")
    row, net = results.runs.iloc[0], results.network("small", "trainlm")
    assert results.history("small", "trainlm")["mse"].iloc[-1] == pytest.approx(row["mse"])
    for loaded in scenario, results.cases["small"].scenario:
        loop, evaluation = loaded.loop_and_evaluation("push")
        assert evaluation.response(loop, net).metrics.peak_angle == pytest.approx(
            row["push.peak_angle"], rel=1e-3
        )
    assert pc.check(net).margins.delay == pytest.approx(row["delay_margin"])


def test_result_folder_2_holds_its_plant_and_its_controllers():
    results = pc.Results(HERE / "results-2")
    rows = results.runs.set_index("trainer")
    assert results.successes("small", "mine").all()
    assert results.history("small", "trainlm")["recovered"].notna().any()
    for scenario in pc.load_scenario(HERE / "scenario-1-plant.toml"), results.cases["small"].scenario:
        assert scenario.rig.rest.input == pytest.approx([0.02 * (0.02 * 9.81 / 8e-5) ** 0.5])
        for name in rows.index:
            margin = pc.LocalLoop(scenario.loop, results.network("small", name)).margins.delay
            assert margin == pytest.approx(rows.loc[name, "delay_margin"], rel=1e-6)


def test_controller_1_keeps_its_filter_and_its_integral():
    controller = pc.load(HERE / "results-2" / "networks" / "small_lqr_0.json")
    assert controller.measured == ("z",)
    assert controller.memory_names == ("z_integral",)
    memory = controller.start([0.02])
    u, memory = controller.step(memory, [0.0201])
    rate = (1 - np.exp(-2 * np.pi * 100 * 0.002)) * 0.0001 / 0.002
    assert u == pytest.approx(controller([0.0201, rate, 0.0]))
    assert memory[-1] == pytest.approx(0.002 * 0.0001)
