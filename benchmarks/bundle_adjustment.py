"""A bundle adjustment with 100,000 residuals, beside SciPy's `least_squares` on a hand-written sparse Jacobian."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, sparse

import nlpbridge as nb
from benchmarks.measure import MEGABYTE, Scoreboard, in_fresh_process, peak_bytes, resident_bytes, timed

CAMERAS, POINTS, VIEWS_OF_A_POINT = 50, 10_000, 5
FOCAL_LENGTH, PIXEL_NOISE = 500.0, 0.5
KNOWN_CAMERAS = 2  # they fix the scene's position, orientation and size
AGAIN = "seconds to solve again"


def project(camera: torch.Tensor, point: torch.Tensor) -> torch.Tensor:
    """A camera is a rotation vector and a translation."""
    angle = camera[..., :3].norm(dim=-1, keepdim=True)
    axis = camera[..., :3] / angle
    along = (axis * point).sum(-1, keepdim=True) * axis
    seen = along + angle.cos() * (point - along) + angle.sin() * torch.linalg.cross(axis, point) + camera[..., 3:]
    return FOCAL_LENGTH * seen[..., :2] / seen[..., 2:]


@dataclass
class Scene:
    known: torch.Tensor
    start: dict[str, torch.Tensor]
    camera_of: torch.Tensor
    point_of: torch.Tensor
    pixels: torch.Tensor

    def observed(self, v: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat([self.known, v["cameras"]])[self.camera_of], v["points"][self.point_of]

    def residuals(self, v: dict[str, torch.Tensor]) -> torch.Tensor:
        return project(*self.observed(v)) - self.pixels


def make_scene(cameras: int, points: int) -> Scene:
    rng = np.random.default_rng(0)
    poses = torch.tensor(np.hstack([rng.normal(0, 0.4, (cameras, 3)), rng.normal([0, 0, 8], 1, (cameras, 3))]))
    places = torch.tensor(rng.uniform(-2, 2, (points, 3)))
    camera_of = torch.tensor(rng.random((points, cameras)).argsort(axis=1)[:, :VIEWS_OF_A_POINT]).flatten()
    point_of = torch.arange(points).repeat_interleave(VIEWS_OF_A_POINT)

    def blurred(values: torch.Tensor, noise: float) -> torch.Tensor:
        return values + torch.tensor(rng.normal(0, noise, values.shape))

    start = {"cameras": blurred(poses[KNOWN_CAMERAS:], 0.03), "points": blurred(places, 0.1)}
    pixels = blurred(project(poses[camera_of], places[point_of]), PIXEL_NOISE)
    return Scene(poses[:KNOWN_CAMERAS], start, camera_of, point_of, pixels)


def with_nlpbridge(scene: Scene) -> dict[str, float]:
    problem = nb.LeastSquares(scene.residuals, scene.start)
    result = problem.solve()
    assert result.success, result.message
    again, _ = timed(problem.solve)
    return {"cost": result.fun, "iterations": result.nit, AGAIN: again}


def with_standard_errors(scene: Scene) -> dict[str, float]:
    result = nb.LeastSquares(scene.residuals, scene.start).solve()
    seconds, _ = timed(result.standard_errors, "cameras")
    return {"cost": result.fun, "seconds for the cameras' standard errors": seconds}


def by_hand(scene: Scene) -> dict[str, float]:
    """Each observation's 2 x 9 block comes from `vmap(jacrev)`. SciPy has the options that nlpbridge gives it."""
    split = scene.start["cameras"].numel()
    of_cameras = 6 * (scene.camera_of[:, None] - KNOWN_CAMERAS) + torch.arange(6)
    columns = torch.cat([of_cameras, split + 3 * scene.point_of[:, None] + torch.arange(3)], 1)
    columns = columns.repeat_interleave(2, 0).numpy()
    is_variable = columns >= 0
    starts = np.concatenate([[0], is_variable.sum(1).cumsum()])
    blocks = torch.func.vmap(torch.func.jacrev(project, argnums=(0, 1)))

    def unpack(x: np.ndarray) -> dict[str, torch.Tensor]:
        return {"cameras": torch.tensor(x[:split]).view(-1, 6), "points": torch.tensor(x[split:]).view(-1, 3)}

    def jacobian(x: np.ndarray) -> sparse.csr_array:
        entries = torch.cat(blocks(*scene.observed(unpack(x))), 2).reshape(-1, 9).numpy()
        return sparse.csr_array((entries[is_variable], columns[is_variable], starts), (len(columns), x.size))

    x0 = torch.cat([value.flatten() for value in scene.start.values()]).numpy()
    options = {"x_scale": "jac", "ftol": 1e-15, "xtol": 1e-15, "gtol": None}
    options["tr_options"] = {"atol": 1e-12, "btol": 1e-12}
    found = optimize.least_squares(lambda x: scene.residuals(unpack(x)).flatten().numpy(), x0, jacobian, **options)
    return {"cost": found.cost, "iterations": found.njev - 1}


def measure(solve) -> dict[str, float]:
    solve(make_scene(5, 200))  # loads the libraries
    scene, before = make_scene(CAMERAS, POINTS), resident_bytes()
    seconds, figures = timed(solve, scene)
    figures = {"seconds": seconds - figures.get(AGAIN, 0.0), "added MB": (peak_bytes() - before) / MEGABYTE} | figures
    print(f"  {solve.__name__}: " + ", ".join(f"{name} {value:.5g}" for name, value in figures.items()), flush=True)
    return figures


def main() -> None:
    board, n, m = Scoreboard(), 6 * (CAMERAS - KNOWN_CAMERAS) + 3 * POINTS, 2 * VIEWS_OF_A_POINT * POINTS
    print(f"Bundle adjustment: {m:,} residuals, {n:,} variables. A dense Jacobian would take {8e-9 * m * n:.0f} GB.")
    ours, with_errors, theirs = (in_fresh_process(measure, f) for f in (with_nlpbridge, with_standard_errors, by_hand))
    board.at_most("difference in the cost", abs(ours["cost"] / theirs["cost"] - 1), 1e-9, "")
    board.at_most("added memory, with standard errors", with_errors["added MB"], 1000, " MB")
    board.finish()


if __name__ == "__main__":
    main()
