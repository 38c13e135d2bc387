"""Label a run's images in the order of its model's outputs."""

from dataclasses import dataclass

from toughen.data import ClassMap, Splits, least_outputs, match_by_name, match_classes
from toughen.models import LoadedModel
from toughen.runs import RunMetadata


@dataclass(frozen=True)
class ClassChoice:
    """All that decides a run's classes, besides its model and its images.

    Attributes:
        chosen: The user's names for the outputs.
        dataset_names: What a `Dataset` calls its labels.
        stored: The run's metadata, if it has begun. It then keeps its classes, whatever the model says today.
    """

    chosen: tuple[str, ...] | None
    dataset_names: tuple[str, ...] | None
    stored: RunMetadata | None

    def named(self, loaded: LoadedModel) -> LoadedModel:
        """Return the model with the chosen names in place of its own, if they are as many."""
        if self.chosen is None or len(self.chosen) != len(loaded.info.class_names or ()):
            return loaded
        return loaded.with_class_names(self.chosen)

    def for_network(self, splits: Splits, loaded: LoadedModel, pretrained: bool) -> ClassMap:
        """Return the outputs of a named network: its own if it knows every class, or else a new head's."""
        if self.chosen is not None:
            return match_classes(
                splits.image_sets, len(self.chosen), self.chosen, self.dataset_names, are_chosen=True
            )
        has_head = pretrained or loaded.weights is not None
        return self._own_outputs(splits, loaded, has_head) or ClassMap.unchanged(splits.train)

    def expected_outputs(self, splits: Splits, loaded: LoadedModel) -> int:
        """Return how many outputs the user's own module should have, which tells its logits from other outputs."""
        names = self.chosen or self._names(loaded)
        return len(names) if names else least_outputs(splits.train)

    def for_module(self, splits: Splits, loaded: LoadedModel, outputs: int) -> ClassMap:
        """Return the outputs of the user's own module, whose head stays."""
        images = splits.train
        if self.chosen is not None:
            return match_classes(splits.image_sets, outputs, self.chosen, self.dataset_names, are_chosen=True)
        names = self._names(loaded)
        own = self._own_outputs(splits, loaded, has_head=len(names or ()) == outputs)
        if own is not None:
            return own
        if images.class_names is None or len(images.class_names) == outputs:  # the head learns new classes
            return ClassMap.unchanged(images)
        return match_classes(splits.image_sets, outputs, names)

    def _names(self, loaded: LoadedModel) -> tuple[str, ...] | None:
        if self.stored is None:
            return loaded.info.class_names
        return tuple(self.stored.class_names) if self.stored.class_names else None

    def _own_outputs(self, splits: Splits, loaded: LoadedModel, has_head: bool) -> ClassMap | None:
        """Return the outputs that the classes have in the model as it is, if all have one."""
        names = self._names(loaded)
        if names is None or not has_head:
            return None
        by_name = match_by_name(splits.image_sets, names, self.dataset_names)
        if by_name is not None:
            return by_name
        numbers = tuple(map(str, range(len(names))))
        # After a run, other numbered classes are more likely another task than the same one.
        if splits.train.class_names == numbers and not loaded.info.config:
            return ClassMap({}, names)
        are_reordered_numbers = names != numbers and set(names) == set(numbers)
        return match_by_name(splits.image_sets, names, numbers) if are_reordered_numbers else None
