from rankwise.errors import UserError as UserError
from rankwise_tools.catalogue import copy as copy
from rankwise_tools.catalogue import list_bundles
from rankwise_tools.convert.command import convert as convert
from rankwise_tools.data.cache import cache as cache
from rankwise_tools.data.check import check as check
from rankwise_tools.data.fetch import fetch as fetch
from rankwise_tools.data.preview import preview as preview
from rankwise_tools.importing.command import import_model
from rankwise_tools.outcomes import Predictions as Predictions
from rankwise_tools.outcomes import Run as Run
from rankwise_tools.outcomes import Scores as Scores
from rankwise_tools.outcomes import Stopped as Stopped
from rankwise_tools.results.compare import compare as compare
from rankwise_tools.results.report import report as report
from rankwise_tools.results.score import score as score
from rankwise_tools.reviewing.accept import accept as accept
from rankwise_tools.reviewing.review import review as review
from rankwise_tools.running.adopt import adopt as adopt
from rankwise_tools.running.demo import demo as demo
from rankwise_tools.running.doctor import doctor as doctor
from rankwise_tools.running.folds import folds as folds
from rankwise_tools.running.launch import launch as launch
from rankwise_tools.running.scale import scale as scale
from rankwise_tools.running.verbs import evaluate as evaluate
from rankwise_tools.running.verbs import predict as predict
from rankwise_tools.running.verbs import train as train
from rankwise_tools.sharing.export import export as export
from rankwise_tools.sharing.pack import pack as pack
from rankwise_tools.sharing.verify import verify as verify

__version__: str
import_ = import_model
list = list_bundles
