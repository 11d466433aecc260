"""bf.Family."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesfound as bf

ANGLES = bf.Family(lambda mu, kappa: dist.VonMises(mu, kappa), mu="identity", kappa="log")


@pytest.mark.slow
def test_angles_match_scipy_and_need_their_family_to_load(tmp_path):
    y = np.random.default_rng(0).vonmises(0.5, 4, 2000)
    kappa, mu, _ = stats.vonmises.fit(y, fscale=1)

    post = bf.Model("y ~ 1", {"y": y}, family=ANGLES).sample(seed=0)
    post.save(tmp_path / "fit.nc")

    assert post.engine == "whitened"
    np.testing.assert_allclose(post.summary().estimate, [mu, kappa], rtol=0.01)
    with pytest.raises(bf.BayesfoundError, match="family="):
        bf.load(tmp_path / "fit.nc")
    assert bf.load(tmp_path / "fit.nc", family=ANGLES).summary().equals(post.summary())


def test_links_must_name_the_arguments():
    with pytest.raises(bf.BayesfoundError, match="name the function's arguments"):
        bf.Family(lambda rate: dist.Poisson(rate), mean="log")
