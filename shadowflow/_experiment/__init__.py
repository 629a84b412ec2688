"""The pipeline of one sampled call: an `Experiment` makes two `Observation`s and a `Result`."""
