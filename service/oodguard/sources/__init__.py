"""The one reader of a source of photos: a folder, a table, Parquet files or a zip."""

from oodguard.sources.photos import ListedPhoto, Listing
from oodguard.sources.reading import find_photos, is_source, list_photos
from oodguard.sources.unpacking import shown_path

__all__ = ["ListedPhoto", "Listing", "find_photos", "is_source", "list_photos", "shown_path"]
