// Stands in for a header that libtorch does not ship; see context.h.
#pragma once
