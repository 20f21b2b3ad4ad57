"""The environments in examples/environments are solvable from their observations."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples/environments"


def test_the_calculator_rejects_code_and_rewards_the_correct_answer():
    environment = runpy.run_path(str(EXAMPLES / "calculator.py"))["Calculator"]()
    question = environment.reset(seed=3)[0].rpartition("What is ")[2].rstrip("?\n")
    assert environment.step("calc __import__('os')\n")[1:3] == (-0.1, False)
    result = environment.step(f"calc {question}\n")[0].removeprefix("Result: ")
    assert environment.step(f"answer {result}")[1:] == (1.0, True, False, {"is_success": True})


def test_the_grid_world_observation_names_the_direction_of_the_goal():
    environment = runpy.run_path(str(EXAMPLES / "grid_world.py"))["GridWorld"](extra_move_count=0)
    for seed in range(20):
        (observation, info), is_done = environment.reset(seed=seed), False
        while not is_done:
            action = next(candidate for candidate in info["candidates"] if candidate in observation)
            observation, reward, terminated, truncated, info = environment.step(action)
            is_done = terminated or truncated
        assert info["is_success"] and reward == 1.1
