"""Which batches of data.val and data.test are scored, and how they are shared out."""

from trainkit.config.schema import Config
from trainkit.data.sources.scored import Scored
from trainkit.data.sources.source import Source
from trainkit.errors import TrainkitError
from trainkit.lightning import setup as lightning
from trainkit.tasks.task import Task


def scored(source: Source, task: Task, config: Config) -> Source:
    limit = config.trainer.val_batches if source.reading.key == "data.val" else None
    stitcher, batch_size = source.stitcher(), source.reading.batch_size
    if limit and stitcher and limit * batch_size < stitcher.first_patches:
        raise TrainkitError(
            f"trainer.val_batches={limit} would score nothing: patches are scored as whole samples, and the first of "
            f"data.val has {stitcher.first_patches:,}. Set it to at least {-(-stitcher.first_patches // batch_size)}."
        )
    keeps_whole, takes_turns = lightning.scores_whole_batches(task)
    return Scored(source, limit, keeps_whole, takes_turns) if limit or keeps_whole else source
