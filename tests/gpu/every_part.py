"""Methods that between them hold every part, with short attacks."""

import pytest

METHODS = {
    "natural": {},
    "pgd+trades+faat+awp": {"pgd": {"steps": 2}},
    "fat+ikl": {"fat": {"steps": 3}},
    "free+alp+dial": {"free": {"replays": 2}},
    "nfgsm+lbgat+ccg": {},
    "atta+mart+afd": {},
    "cat": {"cat": {"levels": 2}},
    "dat": {"dat": {"steps": 3}},
    "fast": {},
    "nuat": {},
    "pgi": {},
}

for_every_part = pytest.mark.parametrize(
    "settings", [{"method": method, **settings} for method, settings in METHODS.items()], ids=METHODS
)
