import numpy as np
import pytest

from examples import forces, physics_informed, private_digits, straight_through

pytestmark = pytest.mark.slow


def test_a_layer_learns_through_rounding():
    before, after = straight_through.main()
    assert before < 0.3 and after > 0.9


def test_grad_cam_points_at_the_digit(tmp_path):
    from examples import grad_cam

    assert grad_cam.main(tmp_path) > 0.7
    assert (tmp_path / "grad_cam.png").read_bytes().startswith(b"\x89PNG")


def test_forces_have_their_closed_form_and_conserve_energy():
    _, on_two_atoms = forces.force_field()(np.array([[0.0, 0, 0], [2, 0, 0]]))
    pull = 2 * (1 - np.exp(-1)) * np.exp(-1)
    np.testing.assert_allclose(on_two_atoms, [[pull, 0, 0], [-pull, 0, 0]], atol=1e-12)
    assert forces.main() < 1e-3


def test_the_physics_informed_network_solves_its_equation():
    assert physics_informed.main() < 0.02


def test_private_training_learns_and_agrees_with_opacus(tmp_path):
    result = private_digits.main(tmp_path)
    assert result.accuracy > 0.7
    assert result.epsilon == pytest.approx(result.opacus_epsilon, rel=1e-3)
    assert result.difference < 1e-5
