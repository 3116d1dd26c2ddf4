"""Which batches of data.val and data.test are scored, and how they are shared out."""

from trainkit.config.schema import Config
from trainkit.data.sources.scored import Scored
from trainkit.data.sources.source import Source
from trainkit.lightning import setup as lightning
from trainkit.tasks.task import Task


def scored(source: Source, task: Task, config: Config) -> Source:
    limit = config.trainer.val_batches if source.reading.key == "data.val" else None
    keeps_whole, takes_turns = lightning.scores_whole_batches(task)
    return Scored(source, limit, keeps_whole, takes_turns) if limit or keeps_whole else source
