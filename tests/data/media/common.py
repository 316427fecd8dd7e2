import json

from ortgrad.data import DataOptions, Sampler, open_data
from ortgrad.settings import Settings, with_options
from ortgrad.settings.audio import AudioSettings
from ortgrad.settings.image import ImageSettings


def read_as(config, source, fields, model=None, **options):
    """All rows in one batch, as a preprocessor's config says, and the settings for an export."""
    settings = Settings(
        image=ImageSettings.of(config, model), audio=AudioSettings.of(config, model)
    )
    data = open_data(source, fields, DataOptions(**options), settings)
    (batch,) = data.batches(Sampler(10_000))
    return batch.arrays, with_options(settings, vars(data.options))


def as_json(config):
    return json.loads(json.dumps(config))
