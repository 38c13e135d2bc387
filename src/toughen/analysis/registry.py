"""Every analysis that reports and studies can run, by the name under which its result is kept.

To add one, write a file with its result type, its computation and an `AnalysisKind`, and add a line here. If it has
a chart, add that to `RUN_FIGURES` in reports/figures.py, and every report shows it.

Studies know no analysis by name. They offer each entry of `kind.columns`, which has a column's title, its decimals
and how to read its figure from the result, and they estimate the cost with `kind.passes(test_images)`.
A score is not listed, as it is an evaluation: its result is a `Result`, and its cost depends on its attacks.
"""

from toughen.analysis.base import AnalysisKind
from toughen.analysis.center_distance import ADVERSARIAL_CCD, CLEAN_CCD
from toughen.analysis.cross_over import CROSS_OVER
from toughen.analysis.embedding import EMBEDDING
from toughen.analysis.everyday import EVERYDAY_THREATS
from toughen.analysis.examples import GALLERY
from toughen.analysis.photo import PHOTO
from toughen.analysis.pictures import THUMBNAILS
from toughen.analysis.radius_curve import RADIUS_CURVE
from toughen.analysis.risk_bound import RISK_BOUND

ANALYSES: dict[str, AnalysisKind] = {
    "photo": PHOTO,
    "thumbnails": THUMBNAILS,
    "everyday": EVERYDAY_THREATS,
    "radius": RADIUS_CURVE,
    "gallery": GALLERY,
    "tsne": EMBEDDING,
    "ccd": CLEAN_CCD,
    "ccd-adversarial": ADVERSARIAL_CCD,
    "cross-over": CROSS_OVER,
    "bound": RISK_BOUND,
}
