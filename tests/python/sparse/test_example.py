import importlib.util
import pathlib
import sys

import numpy as np
import pytest

meshio = pytest.importorskip("meshio")
pytest.importorskip("matplotlib")


@pytest.fixture(scope="module")
def example():
    path = pathlib.Path(__file__).resolve().parents[3] / "examples" / "elasticity.py"
    spec = importlib.util.spec_from_file_location("elasticity", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(example, tmp_path, monkeypatch):
    """From the command line's words to the displacements in the file that it writes."""

    def run(*words):
        example.main([str(word) for word in words])
        assert pathlib.Path("elasticity.png").read_bytes().startswith(b"\x89PNG")
        return meshio.read("elasticity.vtu").point_data["displacement"]

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("kind", ["tetra", "hexahedron"])
def test_the_tip_deflection_approaches_beam_theory(example, torch_device, kind):
    material, errors = example.Material(), []
    for across in (2, 4, 8):
        points, cells = example.make_beam(across, kind)
        moved = example.displacements(
            example.assemble(points, cells, material, torch_device.device)
        )
        # Euler and Bernoulli's w L^4 / (8 E I), for a square section of side 0.1.
        expected = 7850 * 9.81 * 0.1**2 / (8 * 210e9 * 0.1**4 / 12)
        errors.append(abs(moved[np.isclose(points[:, 0], 1), 2].mean() / -expected - 1))
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    assert errors[2] < 0.07


@pytest.mark.parametrize("suffix", ["vtu", "mesh"])
def test_an_untidy_mesh_gives_the_tidy_one_s_answer(example, run, suffix):
    points, cells = example.make_beam(2)
    expected = run("--across", 2)
    cells = cells["tetra"] + 1
    cells[::3, :2] = cells[::3, 1::-1]
    blocks = [
        ("triangle", cells[:9, :3]),
        ("tetra", cells[:100]),
        ("line", cells[:5, :2]),
        ("tetra", cells[90:]),
        ("tetra", [[1, 2, 4, 5]]),  # Flat.
    ]
    meshio.write(f"untidy.{suffix}", meshio.Mesh([[-7, 0, 0], *points, [0, 0, 9]], blocks))
    moved = run(f"untidy.{suffix}")
    assert not moved[[0, -1]].any()
    np.testing.assert_allclose(moved[1:-1], expected, atol=1e-5 * np.abs(expected).max())


def test_hexahedra_and_tetrahedra_in_one_mesh(example, run):
    points, cubes = example.make_beam(2, "hexahedron")
    tetrahedra = example.make_beam(2)[1]["tetra"]
    # The last layer of four cubes is cut up. It bears almost no load, so that changes little.
    blocks = [("hexahedron", cubes["hexahedron"][:-4]), ("tetra", tetrahedra[-24:])]
    meshio.write("mixed.vtu", meshio.Mesh(points, blocks))
    expected = run("--across", 2, "--cells", "hexahedron")
    np.testing.assert_allclose(run("mixed.vtu"), expected, atol=0.01 * np.abs(expected).max())


def test_a_round_end_is_clamped_too(run, data_folder):
    moved = run(data_folder / "ball.msh")
    assert moved.shape == (1647, 3)
    assert (~moved.any(1)).sum() >= 3
    assert moved[:, 1:].mean(0).min() < 0


CORNERS = np.array([*np.eye(4, 3), *(np.eye(4, 3) + np.array([9, 0, 0]))])


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([("triangle", [[0, 1, 2]])], "has no tetrahedra or hexahedra; its cells are: triangle"),
        ([("tetra", [[0, 1, 2, 3]]), ("pyramid", [[0, 1, 2, 3, 4]])], "has pyramid cells"),
        ([("tetra", [[0, 1, 2, 8]])], "names a node"),
        ([("tetra", [[0, 1, 2, 2]])], "all flat"),
        ([("tetra", [[0, 1, 2, 3], [4, 5, 6, 7]])], "1 of its parts .* would fall"),
        ([("hexahedron", [[0, 1, 2, 3, 5, 4, 7, 6]])], "1 of its hexahedra are folded"),
        (None, "meshio cannot read it"),
    ],
)
def test_a_mesh_that_cannot_be_simulated_says_why(run, blocks, message):
    if blocks is None:
        pathlib.Path("bad.vtu").write_text("not a mesh")
    else:
        meshio.write("bad.vtu", meshio.Mesh(CORNERS, blocks))
    with pytest.raises(SystemExit, match=f"^bad.vtu: .*{message}"):
        run("bad.vtu")
    assert not pathlib.Path("elasticity.vtu").exists()
