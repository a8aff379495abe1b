"""One file as a dataset, with no job around it."""

from megatune_engine.data.corpus import CorpusFile, read_corpus
from megatune_engine.data.dataset import whole_dataset


def prepare(file, *, columns, cores=1, sampled=False, **options):
    """`options` are those of `read_corpus`."""
    return whole_dataset(read_corpus([CorpusFile(file, columns)], cores=cores, sampled=sampled, **options))
