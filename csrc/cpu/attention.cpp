#include "cpu/launch.h"
