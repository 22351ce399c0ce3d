"""Opens the results tree for the commands that need no daemon, and translates its errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import BadRequest, RpmsmithError
from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_signer.errors import NoKey, SignerError
from rpmsmith_worker.results.results_tree import ResultsTree


@contextmanager
def open_results_tree(installation: Installation) -> Iterator[ResultsTree]:
    logging.basicConfig(format="rpmsmith: %(message)s")
    logging.getLogger("gnupg").setLevel(logging.CRITICAL)
    try:
        with ResultsTree(installation) as tree:
            yield tree
    except (NoKey, BadPackage) as error:
        raise BadRequest(str(error)) from None
    except (SignerError, RepoError) as error:
        raise RpmsmithError(str(error)) from None
