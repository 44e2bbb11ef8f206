"""Reads what a job left for TensorBoard and for its next run."""

from yarn_bootstrap import storage


def scalars(folder):
    """The values of each tag in the event files of a folder, local or not."""
    import tensorflow.compat.v1 as tf

    from yarn_bootstrap.storage import plugin

    plugin.register()
    found = {}
    for entry in storage.listdir(str(folder)):
        if "tfevents" in storage.name(entry.uri):
            for event in tf.train.summary_iterator(entry.uri):
                for value in event.summary.value:
                    found.setdefault(value.tag, []).append(value.simple_value)
    return found


def saved_shapes(folder):
    """The variables of the newest checkpoint in a local folder."""
    import tensorflow.compat.v1 as tf

    return dict(tf.train.list_variables(str(folder)))
