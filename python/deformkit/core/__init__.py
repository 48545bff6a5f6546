"""What everything else stands on: errors, files, shapes, and the native libraries."""
