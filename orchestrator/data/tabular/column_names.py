"""Matching column names with the user's patterns, and with those that imply a role."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

_ID_SUFFIX = r"(_?(ids?|idxs?|index|indexes|no|nr|num|number|count|counter|uuid))?"
_EPISODE = r"(episodes?|eps?|traj|trajector(y|ies)|rollouts?)"

ROLE_PATTERNS = {
    "reward": r"rewards?",
    "episode": rf"(?!eps$){_EPISODE}{_ID_SUFFIX}",  # a bare `eps` usually means epsilon
    "env_index": r"(sub_)?env(ironment)?_?(ids?|idx|index|no|num|number)",
    "time": r"time|timestamp",
    "terminal": r"(is_?)?(terminals?|terminated|terminateds|terminations?)",
    "timeout": r"(is_?|(infos?_)?time_limit_)?(time_?outs?|timed_out|truncateds?|truncations?)",
    "first": rf"is_?first|firsts?|{_EPISODE}_?starts?|new_{_EPISODE}",
    "last": rf"is_?last|{_EPISODE}_?(terminals?|ends?)|end_of_{_EPISODE}",
    "done": r"(is_?)?dones?",
    "log_prob": r"((act|actions?)_)?log_probs?|(act|actions?)_(logp|logprobs?)",
}
"""Role → the pattern that infers it, matched against `normalize_name(column_name)`."""

STEP_PATTERNS = (
    rf"{_EPISODE}_(time_?)?step{_ID_SUFFIX}|step_in_{_EPISODE}",
    rf"(time_?)?steps?{_ID_SUFFIX}|frame_(id|idx|index|no|num|number)",
    r"t",
    r"(global|total|env)_(time_?)?steps?",
)
"""Step counter names, in order of preference. A per-episode counter is preferred to a global one,
because it also marks the episode boundaries."""

VECTOR_PATTERNS = {
    "observation": r"(?P<prefix>obs|observations?|states?)(?P<suffix>_.+|\d+)?",
    "action": r"(?P<prefix>act|actions?)(?P<suffix>_.+|\d+)?",
}

_NEXT_WORDS = {"next", "tp1", "prime"}  # tp1 is t + 1, and tm1 is t − 1
_PREVIOUS_WORDS = {"prev", "previous", "old", "last", "tm1"}
_OBSERVATION_WORDS = {"obs", "observation", "observations", "state", "states"}
_POLICY_OUTPUT = (
    r"(next_)?(states?|act|actions?)_(q_)?values?|states?_(in|out)(_\d+)?|"
    r"(act|actions?)_(log_?)?(p|probs?|probabilit(y|ies)|logits?|dist_inputs|mean|mu|std|sigma|"
    r"noise|entropy|masks?|next|prev|previous)(_?\d+)?"
)
_METADATA_SUFFIX = (
    r"values?|v|q|rewards?|returns?|cost|adv|advantages?|ids?|idx|index|type|name|label|source|"
    r"count|dim|size|time|timestamp|t|step|episode|done|terminal|valid|weight|repeat|space|min|max"
)
_DERIVED_WORD = (
    r"mean|mu|std|var|sigma|noise|noisy|raw|norm|normali[sz]ed|scaled|unscaled|clipped|unclipped|"
    r"pred|predicted|estimate|filtered|mask|entropy|logits?|probs?|old|last"
)
_NEVER_A_COMPONENT = r"next|tp1|prime|prev|previous|tm1|logp|logprobs?|prob|probs|probability"

# Words that show a column to be a measurement, such as `episode_return`, and so to suggest no role.
_MEASUREMENT_WORD = (
    r"returns?|rewards?|scores?|costs?|loss|success|left|remaining|size|duration|delta|dt|max|"
    r"effector|obs|observations?|speed|velocity|pos|position|voltage|temp|temperature"
)
SUGGESTIVE_PATTERNS = {
    "discount": r"(.+_)?(discounts?|not_?(dones?|terminals?)|non_?terminals?)|masks?|cont|"
    r"continues?|(is_)?alive",
    "terminal": r"(.+_)?(dones?|terms?|terminals?|terminate[ds]?|terminations?|absorbing|"
    r"fail|failed|failures?|crash|crashed|dead|died|fell|fallen|game_?over)(_.+)?|d",
    "last": r"(.+_)?(trunc|truncateds?|truncations?|time_?outs?|time_limit|ends?|ended|finished|"
    r"boundar(y|ies)|eoe)(_.+)?|(is_)?(last|final)(_(step|row|flag))?",
    "first": r"(.+_)?((auto_?)?resets?|restarts?)(_.+)?|step_type|"
    r"(is_)?(first|starts?|begin|initial|init)(_(step|row|flag))?",
    "step": r"(.+_)?((time_?)?steps?|ticks?|frames?|iter|iteration|seq|sequence|sample|row)"
    rf"{_ID_SUFFIX}|index|idx|order|unnamed_0|index_level_0|",  # or empty, like pandas' index
    "time": r"(.+_)?(times?|time_?stamps?|date_?time|date|clock|elapsed|ts)"
    r"(_(s|ms|us|ns|secs?|seconds|utc))?|t_(s|ms)|seconds|(created|recorded|logged)_at",
    "episode": rf"(.+_)?{_EPISODE}(_.+)?|indices|"
    rf"(.+_)?(runs?|trials?|sessions?|demos?|games?|segments?|experiments?|paths?){_ID_SUFFIX}",
    "env_index": rf"(env|worker|agent|actor|robot){_ID_SUFFIX}",
}
"""Role → names that suggest it, but are too ambiguous to get it unless listed under `columns`."""

# Correct spelling → role, for fuzzy matching of names such as `epsiode`.
_ROLES_BY_SPELLING = {
    "terminals": "terminal",
    "terminated": "terminal",
    "truncated": "last",
    "timeouts": "last",
    "episode": "episode",
    "trajectory": "episode",
}


def normalize_name(name: str) -> str:
    """Convert to snake_case: `episodeId`, `Episode ID` and `episode.id` give `episode_id`."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[^\W_]+", separated.casefold()))


def fold_name(name: str) -> str:
    """Case-fold `name`, and replace each run of spaces, dashes or underscores by one `_`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def match_name(names: Sequence[str], name: str) -> list[int]:
    """Return the indices of the `names` that equal `name` or, failing that, its folded form."""
    # Exact matches take precedence, so that `v` and `V` can be different columns.
    exact_indices = [index for index, other in enumerate(names) if other == name]
    return exact_indices or [
        index for index, other in enumerate(names) if fold_name(other) == fold_name(name)
    ]


def match_pattern(names: Sequence[str], pattern: str) -> list[int]:
    """Return the indices of the `names` that equal `pattern`, or else match it as a wildcard."""
    wildcard = fold_name(pattern).replace("[", "[[]")  # escaped, so `x[0]` matches literally
    indices = match_name(names, pattern) or [
        index for index, name in enumerate(names) if fnmatchcase(fold_name(name), wildcard)
    ]
    if is_numbered([names[index] for index in indices]):
        indices.sort(key=lambda index: parse_integers(names[index]))
    return indices


def is_numbered(names: Sequence[str]) -> bool:
    """Whether `names` differ only in their numbers, as `obs_0` and `obs_1` do, or are one name."""
    return len({re.sub(r"\d+", "0", fold_name(name)) for name in names}) == 1


def parse_integers(name: str) -> list[int]:
    """Return the integers in `name`, as a sort key that puts obs_10 after obs_9."""
    return [int(digits) for digits in re.findall(r"\d+", name)]


def find_step_rank(name: str) -> int | None:
    """Return the index of the first of STEP_PATTERNS that matches `name`."""
    normalized = normalize_name(name)
    ranks = (i for i, pattern in enumerate(STEP_PATTERNS) if re.fullmatch(pattern, normalized))
    return next(ranks, None)


def strip_next_marker(name: str) -> str | None:
    """Return `obs_0` for `next_obs_0` or `obs_next_0`, and None if `name` has no such marker."""
    words = normalize_name(name).split("_")
    for index, word in enumerate(words):
        if word in _NEXT_WORDS or (word == "new" and not _OBSERVATION_WORDS.isdisjoint(words)):
            return "_".join(words[:index] + words[index + 1 :])
    return None


def strip_previous_marker(name: str) -> str | None:
    """Return `obs` for `prev_obs` or `old_obs`, and None if `name` has no such prefix."""
    marker, _, base_name = normalize_name(name).partition("_")
    return base_name if marker in _PREVIOUS_WORDS else None


def is_policy_output(name: str) -> bool:
    """Whether `name` is a standard term for what a policy computes, such as `state_value`."""
    return bool(re.fullmatch(_POLICY_OUTPUT, normalize_name(name)))


def is_ambiguous_component(name: str, siblings: set[str]) -> bool:
    """Whether `name` may be metadata of an observation or action, and not a component of it.

    `siblings` holds the normalized names of all the candidates for the same role.
    """
    words = normalize_name(name).split("_")
    suffix = "_".join(word for word in words[1:] if not word.isdecimal())
    if is_policy_output(name) or re.fullmatch(f"{_METADATA_SUFFIX}|{_DERIVED_WORD}", suffix):
        return True
    if strip_next_marker(name) in siblings:
        return True
    for index, word in enumerate(words):
        is_variant = "_".join(words[:index] + words[index + 1 :]) in siblings
        if re.fullmatch(_NEVER_A_COMPONENT, word) or (
            is_variant and re.fullmatch(_DERIVED_WORD, word)
        ):
            return True
    return False


def find_suggested_role(name: str) -> str | None:
    """Return the key of SUGGESTIVE_PATTERNS that `name` suggests, allowing for typos, or None."""
    normalized = normalize_name(name)
    if find_step_rank(name) is not None:
        return "step"
    words = normalized.split("_")
    if any(re.fullmatch(_MEASUREMENT_WORD, word) for word in words):
        return None
    for role, pattern in SUGGESTIVE_PATTERNS.items():
        if re.fullmatch(pattern, normalized):
            return role
    for word in words:
        for match in get_close_matches(word, _ROLES_BY_SPELLING, n=1, cutoff=0.85):
            return _ROLES_BY_SPELLING[match]
    return None
