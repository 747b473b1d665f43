DEVICE float times_sigmoid(float x, float z) { return __fdividef(x, 1 + __expf(-z)); }

DEVICE float activate(float gate, float up) {
{% if config.activation == "silu" %}
  return times_sigmoid(gate, gate) * up;
{% elif config.activation == "gelu" %}
  return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
{% elif config.activation == "gelu_tanh" %}
  return times_sigmoid(gate, 1.59576912f * gate * (1 + 0.044715f * gate * gate)) * up;
{% else %}
  constexpr float kLimit = 7;  // compared so that NaN passes through
  gate = gate > kLimit ? kLimit : gate;
  up = up > kLimit ? kLimit : up < -kLimit ? -kLimit : up;
  return times_sigmoid(gate, 1.702f * gate) * (up + 1);
{% endif %}
}

// One output of two tokens, from a thread's two gates and two ups.
DEVICE u32 activate_fragment(const Sum *four) {
  return OutputPair::of(activate(four[0], four[2]), activate(four[1], four[3])).whole;
}
