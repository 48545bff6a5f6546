// The one table of element types. Python and the adapters read it through dk_element_type_at.
#pragma once

#include "core/deformkit.h"

namespace dk {

// Null for a code that is not in the table.
const dk_element_type* find_element_type(int dtype);

// In bytes, and 0 for DK_ABSENT. Throws for any other code that is not in the table.
int element_size(int dtype);

}  // namespace dk
