"""The object that the API returns."""

from mimir_dlm_plugin.results.schema import RunRecord
lazy from mimir_dlm_plugin.results.summary import Summary


class Run(RunRecord):
    """The fields of run.json."""

    def summary(self) -> Summary:
        """Return the metrics, the controls and the verdict."""
        return Summary(self)
