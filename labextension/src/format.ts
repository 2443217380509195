/** Amounts and states, as they are shown. */

import { Resources } from './api';

export const GIB = 2 ** 30;

export function number(value: number): string {
  return String(Number(value.toFixed(2)));
}

export function size(bytes: number): string {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(bytes || 1) / 10)));
  const scaled = bytes / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

export function amount(resource: string, value: number): string {
  return resource === 'memory' ? size(value) : number(value);
}

/** Such as "2 CPUs, 4 GiB, 1 GPU". */
export function resources(granted: Resources): string {
  const parts = Object.entries(granted)
    .filter(([, value]) => value > 0)
    .map(([name, value]) => {
      const plural = ['CPU', 'GPU'].includes(name) && value > 1 ? 's' : '';
      return name === 'memory' ? size(value) : `${number(value)} ${name}${plural}`;
    });
  return parts.join(', ') || 'nothing reserved';
}

export function capital(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function sentence(text: string): string {
  return capital(text) + (text.endsWith('.') ? '' : '.');
}

export const EXPLANATIONS: Record<string, string> = {
  parked: 'It has lent its CPUs to others, and keeps its memory. The next cell takes them back.',
  hibernated: 'Its variables are saved and its resources are free. The next cell wakes it.',
  reconnecting: 'The cluster cannot be reached. The kernel runs on, and new cells wait until the link is back.',
  dead: 'The next cell starts it again.',
  stopped: 'The next cell starts a new one.'
};
