"""Why a run did not learn."""
