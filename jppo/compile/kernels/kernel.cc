// The kernel for one instruction set, whose name the build defines as KERNEL.
#include "kernel.h"

#include "adam.h"
#include "layers.h"
#include "memories.h"

namespace jppo {

const Kernel KERNEL = {
    {layers::forward, layers::backward, memories::forward, memories::backward, adam::step}};

}  // namespace jppo
