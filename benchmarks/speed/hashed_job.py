"""The job `recommender`, with a hashed table in place of each KeyedEmbedding."""

import json

import keras
from absl import flags

from yarn_bootstrap import FLAGS
from yarn_jobs.recommender import Recommender

flags.DEFINE_string("sizes", None, "As JSON, each table's bytes with Adagrad's sums.")


class Hashed(Recommender):
    def table(self, name):
        rows = json.loads(FLAGS.sizes)[name] // (2 * 4 * FLAGS.embedding_size)
        hashing, table = keras.layers.Hashing(rows), keras.layers.Embedding(rows, FLAGS.embedding_size)
        return lambda ids: table(hashing(ids))


if __name__ == "__main__":
    Hashed().start()
