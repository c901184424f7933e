"""The config fields that the stand-in reads."""

from dataclasses import dataclass, fields


@dataclass
class ExperimentConfig:
    experiment_name: str
    base_model: str
    dataset_member: str
    dataset_nonmember: str
    presampled_dataset_member: str
    presampled_dataset_nonmember: str
    dataset_key: str
    blackbox_attacks: list[str]
    env_config: dict
    skipped_row_count: int = 0
    """A field that only this checkout has, as a fork may."""

    @classmethod
    def from_dict(cls, content, drop_extra_fields):
        return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
