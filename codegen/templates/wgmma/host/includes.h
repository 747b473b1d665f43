{% include "abi.h" %}

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <string>

namespace {

{% for part in ("common/arguments.h", "wgmma/parameters.h", "common/driver.h") %}
{% include part %}

{% endfor %}
{% for part in ("tensor_maps", "product") %}
{% include "wgmma/host/" ~ part ~ ".h" %}

{% endfor %}
}  // namespace
