"""How time and memory grow: with the rows, with the groups, and from fit to fit."""

import pyarrow as pa
import pyarrow.parquet as pq
from measure import cell, measured, reset_peak, row
from modes import fitting
from workloads import ADDITIVE, additive

import bayesfound as bf


def scaling(options, folder):
    for label, family, method, small, large in [
        ("Additive posterior", "gaussian", "sample", (1_000_000, 0), (10_000_000, 0)),
        ("Binary REML", "bernoulli", "map", (1_000_000, 0), (10_000_000, 0)),
        ("Grouped REML", "gaussian", "map", (100_000, 3000), (1_000_000, 30_000)),
    ]:
        few, many = (
            measured("", fitting, rows, family, groups, method, repeats=3 if rows < 1e7 else 1)
            for rows, groups in (small, large)
        )
        sizes = f"{large[0]:,} rows" + f" in {large[1]:,} groups" * bool(large[1])
        ratio = many.second / few.second
        peer = f"a tenth of that: {cell(few)}"
        row(f"{label}, {sizes}", cell(many), peer, f"{ratio:.1f}× the time", "12×", ratio <= 12)


def from_file(path):
    return lambda: bf.Model(ADDITIVE, path).sample(seed=0, progress=False).problems


def streaming(options, folder):
    path = folder / "rows.parquet"
    with pq.ParquetWriter(path, pa.Table.from_pandas(additive(1)).schema) as writer:
        for seed in range(50):
            writer.write_table(pa.Table.from_pandas(additive(1_000_000, seed=seed)))
    ours = measured("bayesfound", from_file, path, repeats=1)
    path.unlink()
    label, is_met = "Additive posterior, 50,000,000 rows in Parquet", ours.process < 2e9
    row(label, cell(ours), "", f"{ours.process / 1e9:.2f} GB in all", "2 GB", is_met)


def hundred_fits():
    def fit(i):
        family = ("gaussian", "bernoulli")[i % 2]
        table = additive(2000 + 97 * (i * 37 % 120), family)
        model = bf.Model(ADDITIVE, table, family=family)
        (model.map() if i % 2 else model.sample(seed=i)).predict(table.head(10 + i))
        return reset_peak()

    def work():
        held = [fit(i) for i in range(120)]
        return max(held[-20:]) - max(held[:20])

    return work


def many_fits(options, folder):
    growth = measured("bayesfound", hundred_fits, repeats=0).answer / 1e6
    label = "100 more fits of 2,000 to 14,000 rows"
    row(label, "", "", f"{growth:+.0f} MB", "under 30 MB", growth < 30)
