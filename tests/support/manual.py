"""Follow a page of the manual."""

import os
import re
import shlex
from itertools import chain
from pathlib import Path

from tests.support.studies import REPOSITORY, run_cli


def blocks(page, language):
    text = (REPOSITORY / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def follow(words, *more):
    """One command, in this process's working folder."""
    program, *arguments = words
    if program == "cd":
        return os.chdir(*arguments)
    if program == "mkdir":
        return Path(arguments[-1]).mkdir(parents=True)
    assert program == "cryobench", words
    matches = [sorted(Path().glob(word)) if "*" in word else [word] for word in arguments]
    outcome = run_cli(*chain(*matches), *more)
    assert outcome.status == 0, f"{words}: {outcome.err}{outcome.out}"
    return outcome
