"""WOFOST 7.2, with one process in each file. `model.py` puts them in order."""

from plantjax.models.wofost.model import Wofost as Wofost
