"""Reading the table that a recipe wrote."""

import csv


def results(folder):
    with open(folder / "results.csv", newline="") as file:
        return list(csv.DictReader(file))
