"""A made-up table with the columns, hospitals and gaps of UCI Heart Disease. No row of it is a real patient's."""

import numpy as np
import pandas as pd

ROWS_AT_HOSPITAL = {"Cleveland": 304, "Hungary": 293, "Switzerland": 123, "VA Long Beach": 200}
SHARE_MISSING = {"trestbps": 0.06, "chol": 0.03, "fbs": 0.1, "thalch": 0.06, "exang": 0.06, "slope": 0.3, "thal": 0.5}


def write(path):
    """Three of the hospitals have only three values of `ca`, and Switzerland gives 0 for every cholesterol."""
    random = np.random.default_rng(0)
    hospital = np.repeat(list(ROWS_AT_HOSPITAL), list(ROWS_AT_HOSPITAL.values()))
    count = len(hospital)
    illness = random.normal(size=count) + 0.7 * (hospital == "Switzerland")

    def sign():
        return 0.6 * illness + random.normal(size=count)

    def graded(names, cuts):
        return np.array(names)[np.digitize(sign(), cuts)]

    table = pd.DataFrame(
        {
            "id": np.arange(1, count + 1),
            "age": (54 + 8 * sign()).round(),
            "sex": graded(["Female", "Male"], [-0.9]),
            "dataset": hospital,
            "cp": graded(["typical angina", "atypical angina", "non-anginal", "asymptomatic"], [-1.6, -0.7, 0]),
            "trestbps": (132 + 15 * sign()).round(),
            "chol": (245 + 40 * sign()).round() * (hospital != "Switzerland"),
            "fbs": graded(["FALSE", "TRUE"], [1.1]),
            "restecg": graded(["normal", "lv hypertrophy", "st-t abnormality"], [0.3, 1]),
            "thalch": (138 - 20 * sign()).round(),
            "exang": graded(["FALSE", "TRUE"], [0.3]),
            "oldpeak": (0.8 + sign()).round(1).clip(0),
            "slope": graded(["upsloping", "flat", "downsloping"], [-0.5, 1.4]),
            "ca": graded([0.0, 1.0, 2.0, 3.0], [0.2, 1, 1.7]),
            "thal": graded(["normal", "fixed defect", "reversable defect"], [-0.1, 0.2]),
            "num": np.digitize(illness, [0, 0.7, 1.1, 1.8]),
        }
    )
    for column, share in SHARE_MISSING.items():
        table[column] = table[column].mask(random.random(count) < share)
    place_at_hospital = table.groupby("dataset").cumcount()
    table["ca"] = table["ca"].where((hospital == "Cleveland") | place_at_hospital.isin([20, 21, 22]))
    table.to_csv(path, index=False, float_format="%g")
    return path
