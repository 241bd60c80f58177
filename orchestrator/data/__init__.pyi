from .catalog import available as available
from .collection.collector import collect as collect
from .collection.online_td3 import train_policy as train_policy
from .dataset import Dataset as Dataset
from .quality.checks import Finding as Finding
from .quality.checks import check as check
from .sources import load as load
from .summary import info as info
