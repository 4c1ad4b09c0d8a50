# Libraries that every build needs. Each back end finds its own.
find_package(fmt 9 REQUIRED)
