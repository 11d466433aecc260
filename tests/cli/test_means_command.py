import io
import json

import numpy as np
import pandas as pd
import pytest

import bayesfound as bf
from bayesfound.cli import main


@pytest.fixture(scope="module")
def saved(responses, tmp_path_factory):
    fit = bf.Model("count ~ f * x + C(g)", responses, family="poisson").map()
    fit.save(path := tmp_path_factory.mktemp("means") / "fit.nc")
    return fit, str(path)


def as_table(records, *labels):
    return pd.DataFrame(records).set_index(list(labels))


def test_json_has_the_means_and_their_contrasts(saved, capsys):
    fit, path = saved
    options = ["--at", "x=-1, 1.5", "--reference", "b", "--scale", "ratio", "--prob", "0.8"]

    assert main(["means", path, "f", "--json", *options]) == 0

    found, means = json.loads(capsys.readouterr().out), fit.means("f", at={"x": [-1, 1.5]})
    ratios = means.contrast(reference="b", scale="ratio")
    pd.testing.assert_frame_equal(as_table(found["means"], "f", "x"), means.summary(0.8))
    pd.testing.assert_frame_equal(as_table(found["contrasts"], "f", "x"), ratios.summary(0.8))


def test_text_has_every_row(saved, capsys):
    assert main(["means", saved[1], "g", "f", "--contrast", "--slope", "x", "--simultaneous"]) == 0

    text = capsys.readouterr().out
    assert text.startswith("Slope in x of the mean of count")
    assert "4 - 3" in text
    assert "..." not in text


def test_a_census_is_poststratified(saved, responses, tmp_path, capsys):
    responses.to_csv(census := tmp_path / "census.csv")
    options = ["--data", str(census), "--weights", "trials", "--within", "h", "--json"]

    assert main(["means", saved[1], *options, "--kind", "survival", "--time", "2"]) == 0

    expected = saved[0].poststratify(
        responses, weights="trials", within="h", kind="survival", time=2
    )
    pd.testing.assert_frame_equal(
        as_table(json.loads(capsys.readouterr().out)["means"], "h"), expected.summary()
    )


def test_predict_writes_several_quantiles(saved, responses, tmp_path, capsys):
    responses[:3].to_csv(new := tmp_path / "new.csv")

    assert (
        main(["predict", saved[1], str(new), "--kind", "quantile", "--q", "0.1", "--q", "0.9"]) == 0
    )

    expected = saved[0].predict(responses[:3], kind="quantile", q=0.9).estimate
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(capsys.readouterr().out))["estimate[0.9]"], expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["dose"], "does not have"),
        (["--at", "x"], "--at x=1,2"),
        (["f", "--weights", "w"], "--data"),
        (["--contrast"], "only one value"),
    ],
)
def test_bad_options_get_one_line(saved, capsys, options, message):
    assert main(["means", saved[1], *options]) == 2

    assert message in capsys.readouterr().err
